"""`request.model` for a node of the user's, whose model is known only once the node calls it."""

from typing import Any

from langchain_core.language_models import BaseChatModel

from toolwire.hooks.own_step import OwnStep

_OF_THE_MODEL = frozenset(
    {
        *("invoke", "ainvoke", "stream", "astream", "batch", "abatch", "generate", "agenerate"),
        *("bind_tools", "with_structured_output", "profile", "_get_ls_params", "_default_config"),
        *("get_num_tokens", "get_num_tokens_from_messages", "get_token_ids"),
    }
)


class ModelNeeded(BaseException):
    """A wrapper has used the model before the node has called it. No `except Exception` swallows this."""


class NodeModel(OwnStep):
    """Hands on to the node's model whatever only that model can do."""

    found: BaseChatModel | None = None

    def __getattribute__(self, name: str) -> Any:
        # `other_state` is unset while LangChain builds the object, and reads its profile.
        if name not in _OF_THE_MODEL or self.other_state is None:
            return super().__getattribute__(name)
        if self.found is None:
            raise ModelNeeded
        return getattr(self.found, name)
