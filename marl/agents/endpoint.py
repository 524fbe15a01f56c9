"""The address at which an agent that does not use marl's API reaches a role's model."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    """The settings of an OpenAI or Anthropic client, for one role in one episode. See `Team.get_endpoint`."""

    base_url: str
    api_key: str = field(repr=False)
    model: str

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that point both clients at this endpoint, for an agent in a subprocess."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.base_url,
            "ANTHROPIC_API_KEY": self.api_key,
        }
