"""Choosing which layers go where, from the model's header and each device's memory and speed."""
