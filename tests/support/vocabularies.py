"""Small tokenizers built as Qwen2's and Llama 2's are. The real ones can't be fetched here."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

TEXT = [
    "system user assistant You are a helpful assistant.\n\nFrame-1: Frame2: Keypoint-3: \n",
    "What is this?\nA. a mug\nB. a pen\nC. a bed\nAnswer with the option's letter from the given choices.",
    "[INST] <Img></Img> [refer] Where is the left hand {<10><20><30><40>}  [/INST] A B C D E F right",
]
HAND = "<|hand|>"


def qwen(*special, **named):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator(TEXT, trainer)
    learnt = json.loads(tokenizer.to_str())["model"]
    made = Qwen2Tokenizer(vocab=learnt["vocab"], merges=list(map(tuple, learnt["merges"])), **named)
    made.add_tokens(["<|im_start|>", "<|im_end|>", HAND, *special], special_tokens=True)
    return made


def save_slow(tokenizer, folder):
    """The files of transformers 4's slow tokenizer, which InternVL's trainer uses."""
    tokenizer.backend_tokenizer.model.save(str(folder))
    added = {str(number): token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()}
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def llama():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator(
        [line.replace("\n", " ") for line in TEXT], trainers.BpeTrainer(vocab_size=190)
    )
    learnt = json.loads(tokenizer.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocabulary, merges = {piece: n for n, piece in enumerate(pieces)}, list(map(tuple, learnt["merges"]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in pieces[:3]])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
