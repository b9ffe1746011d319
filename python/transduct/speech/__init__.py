"""Audio in, words out, with pretrained transducers; and adapting them to new speech."""
