"""Images as discrete codes, which the model samples position by position and a codec turns into pixels."""
