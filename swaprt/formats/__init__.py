"""The files and keys of other libraries, such as transformers and PEFT. None of them is imported until it is used."""
