"""The tokenizer, chat templates, and the encoding of documents."""
