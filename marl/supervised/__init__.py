"""The data of supervised fine-tuning: rows of chat messages, their token ids, and their batches."""
