"""Each private name of another library that the package uses, and where that library defines it."""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import ROOT, missing

FSDP, FSDP2 = "torch.distributed.fsdp", "torch.distributed.fsdp._fully_shard"
PRIVATE_NAMES = {
    "bisect": "_bisect",
    "operator": "_operator",
    "lm_eval.tasks": "_yaml_loader",
    "tokenizers.implementations.base_tokenizer": "_tokenizer",
    "torch": "_dynamo",
    "torch._dynamo.eval_frame": "_orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": "_checkpoint_wrapped_module",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
    "torch.distributed.tensor.placement_types": "_StridedShard",
    f"{FSDP}._common_utils": "_fsdp_flattened _fsdp_wrapped_module",
    f"{FSDP}._flat_param": "_local_shard _param_infos _shapes _shard_param_infos "
    "_shared_param_infos",
    f"{FSDP}._init_utils": "_inter_node_pg",
    f"{FSDP}.fully_sharded_data_parallel": "_flat_param _has_params",
    f"{FSDP2}._fsdp_param": "_module_info",
    f"{FSDP2}._fsdp_state": "_fsdp_param_group _fsdp_param_groups",
    f"{FSDP2}._fully_shard": "_get_fsdp_state",
    "torch.nn.modules.module": "_buffers _modules _non_persistent_buffers_set _parameters",
    "torch.serialization": "_get_layout",
    "tqdm.std": "_instances",
    "transformers.configuration_utils": "_attn_implementation _name_or_path",
    "transformers.modeling_utils": "_auto_class _from_config _get_dtype_plan "
    "_keep_in_fp32_modules_strict",
}
NOT_PRIVATE = {
    *("_asdict", "_fields", "_replace"),  # a named tuple's, and documented
    *("_core", "_local", "_reconstruct", "_states", "_step"),  # only in files that others wrote
    *("_aptbench_callbacks", "_bpb", "_health", "_high", "_low", "_short", "_tasks"),  # ours
}
LISTED = {name: module for module, names in PRIVATE_NAMES.items() for name in names.split()}


def definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
                yield node.attr


def mentions(tree):
    """Names in attributes, imports, keywords and strings, but not in the pieces of a text."""
    texts = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr | ast.Expr)]
    pieces = {id(part) for text in texts for part in ast.iter_child_nodes(text)}
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(attr="endswith" | "removesuffix" | "replace")):
                pieces |= set(map(id, node.args))
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.keyword(arg=str(name)):
                yield name
            case ast.ImportFrom(module=str(name)):
                yield name
            case ast.Constant(value=str(text)) if id(node) not in pieces:
                yield from re.findall(r"^[\w. ]+$", text)


def private_names(tree):
    return {name for text in mentions(tree) for name in re.findall(r"\b_[A-Za-z]\w*", text)}


def foreign_names(sources):
    """By name, a file that uses it. On `self`, a name may come from a class in another file."""
    trees = {file: ast.parse(source) for file, source in sources.items()}
    defined = {file: set(definitions(tree)) for file, tree in trees.items()}
    anywhere, found = set().union(*defined.values()), {}
    for file, tree in trees.items():
        on_others = re.findall(r"(?<!self)(?<!cls)\.(_\w+)|[\"'](_\w+)[\"']", sources[file])
        ours = defined[file] | (anywhere - {name for pair in on_others for name in pair})
        found |= dict.fromkeys(private_names(tree) - ours - NOT_PRIVATE, file)
    return found


@cache
def library_names(module):
    """From its source, since an import would not show the attributes of instances."""
    top, *inner = module.split(".")
    if not (spec := find_spec(top)):
        missing(top)
    path = Path(spec.origin).parent.joinpath(*inner) if inner else Path(spec.origin)
    if path.name == "__init__.py" or path.is_dir():
        return {child.stem for child in (path if inner else path.parent).iterdir()}
    names = set(definitions(tree := ast.parse(path.with_suffix(".py").read_bytes())))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Store()) | ast.ImportFrom(module=name):
                names.add(name)
            case ast.Assign(value=ast.Constant(value=name)):  # for getattr and setattr
                names.add(name)
    return names


def test_the_table_lists_each_private_name_that_the_package_uses_and_no_other():
    files = (ROOT / "aptbench_callback").rglob("*.py")
    used = foreign_names({str(file): file.read_text(encoding="utf-8") for file in files})
    assert {name: file for name, file in used.items() if name not in LISTED} == {}
    assert LISTED.keys() - used.keys() == set()


@pytest.mark.parametrize(("name", "module"), LISTED.items())
def test_a_private_name_has_not_moved(name, module):
    assert name in library_names(module)


@pytest.mark.parametrize(
    "use",
    [
        "model._hidden",
        "model._hidden = 1",
        "getattr(model, '_hidden', None)",
        "NAMES = {'_hidden', 'module'}",
        "from torch import _hidden",
        "from torch._hidden import config",
        "import torch._hidden",
        "load(_hidden=True)",
    ],
)
def test_each_way_to_use_a_private_name_is_found(use):
    own = "class Own:\n def _helper(self): self._state = f'{self}_suffix'"
    assert foreign_names({"own.py": own, "user.py": use}) == {"_hidden": "user.py"}
