"""Recognition of whole recordings: where to cut them, what to decode again, and what to drop.

`survey` finds the voice and the pauses, and `pieces` cuts the recording there. `piece_decoder`
takes each piece through the model, and its result is called a reading. `retries` decodes again
where a reading lacks words. `recording_state` joins the readings at their `seams`, and drops
`hallucinations`. For alignment, `rematching` and `comparison` then set the written words, which the
user gave, against the heard words, which the model recognised.
"""
