"""What is left of a dense module that a layer has replaced: its class, its settings and its shapes."""

import copy

import torch
from torch import nn


class Origin:
    """`module` has the dense one's class, attributes and children, no hooks, and parameters on meta."""

    def __init__(self, dense: nn.Module) -> None:
        self.module = twin = copy.copy(dense)
        vars(twin).update(vars(nn.Module()), training=dense.training)
        for name, child in dense.named_children():
            twin.add_module(name, child)
        twin._parameters = dict.fromkeys(dense._parameters)
        for name, each in dense.named_parameters(recurse=False):
            empty = torch.empty(each.shape, dtype=each.dtype, device="meta")
            twin._parameters[name] = nn.Parameter(empty, each.requires_grad)
