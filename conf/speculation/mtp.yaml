# Drafts tokens with the multi-token prediction (MTP) head that the checkpoint carries.
method: mtp
