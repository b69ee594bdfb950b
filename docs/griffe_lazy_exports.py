"""Marks the imports in a lazily loaded package's `__init__.pyi` as public, for the API generator."""

import griffe


class LazyExports(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        for package in [pkg, *pkg.modules.values()]:
            if not package.is_alias and "lazy_loader" in package.members:
                package.exports = [name for name, path in package.imports.items() if path.startswith("ftorch.")]
