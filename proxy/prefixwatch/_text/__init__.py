"""Users' text: counting its tokens, masking it, cutting it and showing it safely."""
