import ast
from pathlib import Path

import ftorch


def test_no_kernel_unpacks_nested_tuples():
    """Triton 3.6, which torch 2.11 installs, cannot compile that. Later releases and the interpreter can."""
    functions = [
        node
        for path in Path(ftorch.__file__).with_name("kernels").rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(name) for name in node.decorator_list)
    ]
    assert functions
    for function in functions:
        for node in ast.walk(function):
            if isinstance(node, ast.Tuple) and isinstance(node.ctx, ast.Store):
                assert not any(isinstance(target, ast.Tuple) for target in node.elts), (function.name, node.lineno)
