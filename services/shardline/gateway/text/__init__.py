"""Between text and tokens: the tokenizer, chat templates, grammars and reply parsing."""
