"""Running a stock model on tokens laid out our way, through the attention interface of transformers."""
