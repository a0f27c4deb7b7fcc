"""Text on its way to token ids and back: tokenizer, chats, tools, stop strings and grammars."""
