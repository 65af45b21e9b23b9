"""The AdapterCatalog controller."""
