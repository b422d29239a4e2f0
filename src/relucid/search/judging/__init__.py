"""What a network does at one input, in onnxruntime and over the reals. `witness.Judge` weighs the two."""
