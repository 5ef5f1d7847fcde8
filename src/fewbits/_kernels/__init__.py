"""Kernels. A backend turns a problem into a plan, and the plan runs on tensors."""
