"""The frozen mixture of experts, and the float modules that it replaces."""
