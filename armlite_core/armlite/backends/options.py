"""Options as a pydantic model. Only a plugin that uses it imports this, as pydantic is slow to import."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """Subclass this to give a backend options."""

    model_config = ConfigDict(frozen=True, extra="forbid")
