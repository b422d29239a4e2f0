"""The bounds that the engines use, on every node of a graph. (`relucid.bounds` is the public function.)"""
