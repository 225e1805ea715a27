"""The base of every group of settings, and the value types that they share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """The string under each field is its entry in docs/settings.md."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )


def _listed(value: Any) -> Any:
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


def _long_dtype_name(value: Any) -> Any:
    return {"bf16": "bfloat16", "fp32": "float32", "float": "float32"}.get(str(value), value)


Listed = BeforeValidator(_listed)
Names = Annotated[tuple[str, ...], Listed]
Dtype = Annotated[Literal["bfloat16", "float32"], BeforeValidator(_long_dtype_name)]
Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
