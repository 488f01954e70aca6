"""Turns a request into a call on `Team`: the HTTP API and the console."""
