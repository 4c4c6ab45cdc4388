"""The reference implementation and the board drivers. They ship to PYNQ boards, so they must run on Python 3.10."""
