from conformal_cli.kinds.outliers.finding import anomaly_labels, flag_columns

__all__ = ["anomaly_labels", "flag_columns"]
