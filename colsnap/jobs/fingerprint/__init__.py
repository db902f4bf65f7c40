"""What a function's elements depend on: its code, its values, its files and its random draws.

Tokens and the names of parts go into the names of stored entries and receipts. After a change
to their spelling, those are no longer found.
"""
