"""Ends a run by scoring raw validation data as its user will: by the predictor and the export."""

from allennlp_finetune.checking.result import check_result

__all__ = ["check_result"]
