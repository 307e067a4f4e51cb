"""From files of rows to tokenised prompts, and the order in which they are used."""
