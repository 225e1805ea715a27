"""The base of every group of settings, and the value types that they share."""

from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """The string under each field is its entry in docs/settings.md. Users' own keys are further attributes."""

    model_config = ConfigDict(
        frozen=True,
        extra="allow",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    def as_omegaconf(self) -> DictConfig:
        """The form in which classes that were written for verl expect their settings."""
        return OmegaConf.create(self.model_dump(mode="json"))


def _listed(value: Any) -> Any:
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


def _long_dtype_name(value: Any) -> Any:
    return {"bf16": "bfloat16", "fp32": "float32", "float": "float32"}.get(str(value), value)


def _in_a_file(value: str) -> str:
    path, _, name = value.rpartition(":")
    if not path or not name.isidentifier():
        raise ValueError("it is not of the form FILE.py:FUNCTION")
    return value


Listed = BeforeValidator(_listed)
InFile = Annotated[str, AfterValidator(_in_a_file)]
Names = Annotated[tuple[str, ...], Listed]
Dtype = Annotated[Literal["bfloat16", "float32"], BeforeValidator(_long_dtype_name)]
Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
