"""Complex tensors as protobuf blobs, and the wire format beneath them."""
