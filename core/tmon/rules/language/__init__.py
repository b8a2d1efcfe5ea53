"""The rules on the tokens, labels and masks with which a language model is trained."""
