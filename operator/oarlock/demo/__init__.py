"""The demo, as steps that `oarlock demo` narrates and the end-to-end tests check."""
