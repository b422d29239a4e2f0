"""Packages that a plain installation leaves out."""

from importlib.util import find_spec

from relucid.core.errors import InputError


def is_installed(package: str) -> bool:
    return find_spec(package.replace("-", "_")) is not None


def require(purpose: str, *packages: str) -> None:
    """The hint names the packages and not relucid's extra, so it works wherever relucid itself came from."""
    if missing := [package for package in packages if not is_installed(package)]:
        raise InputError(f"{purpose} needs {' and '.join(missing)}; run: pip install {' '.join(missing)}")
