"""An accelerator named `simulated`, whose tensors keep their numbers on the CPU. Importing this registers it.

It is as strict as a real one: an operator may not mix its tensors with the CPU's, and `state` says what it
lacks and what it has done. PyTorch cannot forget a backend, so only a process of its own may import this.
"""

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "simulated"
aten = torch.ops.aten


class State:
    has_float64 = True
    fused_steps_take_a_scale = True
    memory = 1 << 30

    def __init__(self):
        self.operators = set()
        self.waits = []  # The operators for which a host would have stopped until its device was idle.


state = State()


class Module(_DummyBackendModule):
    """Random numbers come from the CPU's generator, so the device has no state of its own."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device):
        return torch.empty(0, dtype=torch.uint8)

    def set_rng_state(self, new_state, device):
        pass


_setup_privateuseone_for_python_backend(NAME, Module())
DEVICE = torch.device(NAME, 0)


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        if numbers.dtype == torch.float64 and not state.has_float64:
            raise TypeError(f"{NAME} has no float64")
        layout = {"layout": numbers.layout} if numbers.is_sparse else {"strides": numbers.stride()}
        self = cls._make_wrapper_subclass(cls, numbers.shape, dtype=numbers.dtype, device=DEVICE, **layout)
        self.numbers = numbers
        return self

    # With these two, `Module.to` swaps a parameter's contents instead of assigning its `data`.
    def __tensor_flatten__(self):
        return ["numbers"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Simulated(parts["numbers"])

    def __repr__(self):
        return f"{self.numbers!r} on {DEVICE}"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return compute(operator, *arguments, **options or {})


def compute(operator, *arguments, **options):
    """Run an operator on the CPU, after checking that a real device could."""
    if operator is aten.convolution_overrideable.default:
        operator = aten.convolution.default
    if options.get("found_inf") is not None and not state.fused_steps_take_a_scale:
        raise RuntimeError(f"{operator} takes no grad_scale or found_inf on {NAME}")
    state.operators.add(operator)
    inputs, structure = tree_flatten((arguments, options))
    on_cpu = [one for one in inputs if type(one) is not Simulated and torch.is_tensor(one) and one.ndim]
    if operator is aten.copy_.default:
        stays = isinstance(arguments[0], Simulated)
        has_to_wait = not stays or (on_cpu and not any(arguments[2:]))
    elif operator is aten._to_copy.default:
        stays = options.get("device", DEVICE) == DEVICE or options["device"].type == NAME
        has_to_wait = not stays or (on_cpu and not options.get("non_blocking"))
    else:
        is_indexing = operator.overloadpacket in (
            aten.index,
            aten.index_put,
            aten.index_put_,
            aten._index_put_impl_,
        )
        indices = [index for index in arguments[1] if index is not None] if is_indexing else []
        if any(not any(one is index for index in indices) for one in on_cpu):
            raise RuntimeError(f"{operator} has tensors on both {DEVICE} and the CPU")
        stays = (options.get("device") or DEVICE).type == NAME
        has_to_wait = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if is_indexing:
            has_to_wait = on_cpu or any(index.dtype == torch.bool for index in indices)
    if has_to_wait:
        state.waits.append(operator)

    owners = {id(one.numbers): one for one in inputs if isinstance(one, Simulated)}
    plain = [
        one.numbers if isinstance(one, Simulated) else "cpu" if isinstance(one, torch.device) else one
        for one in inputs
    ]
    arguments, options = tree_unflatten(plain, structure)
    results = operator(*arguments, **options)

    def back_on_device(numbers):
        owner = owners.get(id(numbers))
        if owner is not None and owner.shape != numbers.shape:  # The operator has resized its output.
            owner.data = Simulated(numbers)
        return Simulated(numbers) if owner is None else owner

    return tree_map_only(torch.Tensor, back_on_device, results) if stays else results


# These catch the operators that create a tensor, and so are given none of the device's.
libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
libraries[0].fallback(compute, "PrivateUse1")
libraries[1].impl(
    "_copy_from",
    lambda source, target, *rest: compute(aten.copy_.default, target, source, *rest),
    "PrivateUse1",
)


def in_16_bits(operator):
    def run(*arguments):
        dtype = torch.get_autocast_dtype(NAME)
        with torch.autocast(NAME, enabled=False):
            return operator(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), arguments))

    return run


libraries[0].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for name in "conv2d", "linear", "prelu":
    libraries[1].impl(name, in_16_bits(getattr(aten, name)), "AutocastPrivateUse1")


def load(file, map_location=None, load_on_cpu=torch.load, **options):
    if map_location != DEVICE:
        return load_on_cpu(file, map_location, **options)
    return {name: tensor.to(DEVICE) for name, tensor in load_on_cpu(file, "cpu", **options).items()}


# A backend in Python has no allocator, which these would need.
torch.load = load
torch.accelerator.get_memory_info = lambda device: (state.memory, state.memory)
torch.Tensor.pin_memory = torch.Tensor.clone
