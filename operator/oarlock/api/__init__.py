"""The `oarlock.dev` API as pydantic models: the one source of the CRDs and of the API reference."""
