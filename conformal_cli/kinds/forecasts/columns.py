from conformal_cli.kinds.forecasts.finding import placed

__all__ = ["placed"]
