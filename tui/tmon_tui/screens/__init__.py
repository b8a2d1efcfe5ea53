"""The five screens, and the views that open from them."""
