"""The encoders of hidden causes. Each is a `base.Encoder`."""
