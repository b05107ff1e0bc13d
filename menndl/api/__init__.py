"""The commands as Python functions, and the wiring behind them."""
