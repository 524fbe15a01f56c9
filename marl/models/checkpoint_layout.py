"""Maps a model's tensors in transformers to the tensors that its checkpoint stores.

The two differ. transformers holds a layer's experts in one tensor, renames Mixtral's modules, and loads only the
decoder of Qwen3.5. vLLM's model classes read the checkpoint's layout.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from marl.models.checkpoint_reader import CheckpointReader
from marl.models.hub import list_weight_files
from marl.models.structure import create_meta_model, get_text_parameters


class CheckpointLayout:
    """The names and shapes under which the checkpoint in `model_directory` stores a model."""

    def __init__(self, model_directory: str) -> None:
        self.model = create_meta_model(model_directory)
        reader = CheckpointReader(model_directory, self.model)
        files = {path: safe_open(path, "pt") for path in list_weight_files(Path(model_directory))}
        model_tensors = self.model.state_dict(keep_vars=True)
        text_parameters = set(get_text_parameters(self.model).values())

        self._stored_names = {name: [source.name for source in sources] for name, sources in reader.sources.items()}
        """By name in the model, the stored tensors that it is loaded from."""
        self._converted_names: set[str] = set()
        """The model's tensors that are split, merged or transposed in the checkpoint."""
        self._untrained_tensors: dict[str, Tensor] = {}
        self._stored_shapes: dict[str, tuple[int, ...]] = {}
        for name, sources in reader.sources.items():
            for stored_name, path, converter_pattern in sources:
                self._stored_shapes[stored_name] = tuple(files[path].get_slice(stored_name).get_shape())
                if model_tensors.get(name) not in text_parameters:
                    self._untrained_tensors[stored_name] = files[path].get_tensor(stored_name)
                elif converter_pattern:
                    self._converted_names.add(name)
        # `revert_weight_conversion` reads this attribute, which `from_pretrained` sets in the same way.
        self.model._weight_conversions = reader.used_transforms

        first_names = {parameter: name for name, parameter in self.model.named_parameters()}
        self._tied_names = {
            name: first_names[parameter]
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if name != first_names[parameter]
        }

    def build_stored_tensors(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the checkpoint's tensors by name, with the values of `parameters` in place of the text parameters.

        Buffers, encoders and layers that transformers does not load come from the checkpoint, in their stored dtype.
        The other tensors are views of `parameters`. A text parameter that `parameters` lacks is omitted.
        """
        tied_parameters = {name: parameters[first] for name, first in self._tied_names.items() if first in parameters}
        tensors = dict(self._untrained_tensors)
        converted_parameters = {}
        for name, parameter in (tied_parameters | dict(parameters)).items():
            if name in self._converted_names:
                converted_parameters[name] = parameter
            else:
                tensors |= dict.fromkeys(self._stored_names.get(name, ()), parameter)
        with _SkipContiguousCopies():
            tensors |= revert_weight_conversion(self.model, converted_parameters)
        return dict(sorted(tensors.items()))

    def find_mismatched_tensors(self) -> list[str]:
        """Return the text parameters that the checkpoint lacks, and the stored tensors that cannot be rebuilt."""
        parameters = get_text_parameters(self.model)
        loaded_names = {self._tied_names.get(name, name) for name in self._stored_names}
        shapes = {name: tuple(tensor.shape) for name, tensor in self.build_stored_tensors(parameters).items()}
        mismatched_names = {name for name, _ in shapes.items() ^ self._stored_shapes.items()}
        return sorted(parameters.keys() - loaded_names) + sorted(mismatched_names)

    def get_stored_module_name(self, module_name: str) -> str:
        """Return the checkpoint's name of the model's linear layer or experts module `module_name`."""
        if module_name.endswith(".experts"):
            stored_name = self._stored_names[f"{module_name}.down_proj"][0]
            return stored_name.partition(".experts.")[0] + ".experts"
        weight_name = f"{module_name}.weight"
        if weight_name in self._converted_names:
            return module_name
        return self._stored_names[weight_name][0].removesuffix(".weight")


class _SkipContiguousCopies(TorchFunctionMode):
    """Makes `Tensor.contiguous` return its input. transformers would copy two thirds of the experts to split them."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return args[0] if function is Tensor.contiguous else function(*args, **kwargs or {})
