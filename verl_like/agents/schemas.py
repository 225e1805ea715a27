"""A tool's description in OpenAI's form, and its reply."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_Open):
    type: str | list[str] | None = None
    description: str | None = None


class OpenAIFunctionParametersSchema(_Open):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_Open):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()


class OpenAIFunctionToolSchema(_Open):
    type: str = "function"
    function: OpenAIFunctionSchema

    def for_template(self) -> dict[str, Any]:
        return {"type": self.type} | self.model_dump(exclude_unset=True, exclude_none=True)


class ToolResponse(BaseModel):
    """Text and images go back to the model. A video is refused."""

    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)
