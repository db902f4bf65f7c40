"""What is particular to each provider, and to obstore, the library that speaks to them all.

aws, google, azure   a user's options and environment, as the settings of a store
connection           the stores for one bucket, with their timeouts
verbs                each request, as plain values
failures             obstore's errors as colsnap's, with no secret in any message
"""
