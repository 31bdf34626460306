"""Forecasts of many series: errors over each series' own scale, pooled over the series for each step."""
