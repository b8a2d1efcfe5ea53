"""The tasks that check the tokens, labels and masks with which a language model is trained."""
