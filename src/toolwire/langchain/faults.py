"""Faults as members of LangChain's `ModelError` family, which its retry and fallback middleware read."""

from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core import exceptions as langchain

from toolwire.client.faults import Fault, FaultKind
from toolwire.core.errors import LimitError, StreamError


class ModelFault(Fault, langchain.ModelError): ...


class AuthenticationFault(ModelFault, langchain.ModelAuthenticationError): ...


class PermissionFault(ModelFault, langchain.ModelPermissionDeniedError): ...


class NotFoundFault(ModelFault, langchain.ModelNotFoundError): ...


class InvalidRequestFault(ModelFault, langchain.ModelInvalidRequestError): ...


class OverflowFault(ModelFault, langchain.ContextOverflowError): ...


class RateLimitFault(ModelFault, langchain.ModelRateLimitError): ...


class ServerFault(ModelFault, langchain.ModelAPIError): ...


class ConnectionFault(ModelFault, langchain.ModelConnectionError): ...


class TimeoutFault(ModelFault, langchain.ModelTimeoutError): ...


class MalformedFault(ServerFault, StreamError): ...


class IncompleteFault(ModelFault, StreamError, langchain.IncompleteStreamError): ...


class LimitFault(ModelFault, LimitError): ...


_CLASSES: dict[FaultKind, type[ModelFault]] = {
    "authentication": AuthenticationFault,
    "permission": PermissionFault,
    "credit": PermissionFault,
    "not_found": NotFoundFault,
    "invalid_request": InvalidRequestFault,
    "no_tools": InvalidRequestFault,
    "too_large": InvalidRequestFault,
    "overflow": OverflowFault,
    "rate_limit": RateLimitFault,
    "server": ServerFault,
    "connection": ConnectionFault,
    "timeout": TimeoutFault,
    "malformed": MalformedFault,
    "incomplete": IncompleteFault,
    "limit": LimitFault,
}


@contextmanager
def model_errors() -> Iterator[None]:
    try:
        yield
    except ModelFault:
        raise
    except Fault as fault:
        error = _CLASSES.get(fault.kind, ModelFault)(str(fault))
        vars(error).update(vars(fault))
        raise error from None
