"""`lint-imports` checks the layers of packages. This checks the modules within them."""

import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import relucid


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("relucid", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_two_classes_share_a_name():
    sources = (path.read_text(encoding="utf-8") for path in Path(relucid.__file__).parent.rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
