"""What FlexDDP is made of."""
