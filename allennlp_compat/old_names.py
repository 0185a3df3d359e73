"""Names that AllenNLP 2.0 to 2.9, or the libraries of their day, could import.

Modules and names are regular expressions. A name's home is a module that has it, or
`module:name` where it is now called otherwise. The first home that has the name counts.
"""

from typing import NamedTuple, Optional, Union


class Gone(NamedTuple):
    advice: str


_RESTORED = "allennlp_compat.restored"
_TRAINING = "allennlp.training"
_CONFIDENCE = f"{_TRAINING}.callbacks.confidence_checks"
_CRF = "allennlp.modules.conditional_random_field"
_TOOLKIT = "allennlp.modules.transformer"
_PUBLIC = r"[A-Za-z]\w*"
_TOKENIZER_MODULE = r"transformers.models.\w+.tokenization_[a-z0-9_]+"
# These families now share the tokenizer of BERT or RoBERTa.
_MERGED_TOKENIZERS = r"transformers.models.(convbert|electra|layoutlm|led|longformer|lxmert).tok\w+"

_TANGO = Gone("Tango is now the package ai2-tango.")
_CALLBACK = Gone("Subclass allennlp.training.TrainerCallback, and list it in 'callbacks'.")
_TENSORBOARD = Gone("Use allennlp.training.callbacks.TensorBoardCallback ('tensorboard').")
_DATASET = Gone("A reader now yields its instances, and allennlp.data.DataLoader holds them.")
_LAZY_DATASET = Gone(
    "A reader now yields its instances, and allennlp.data.DataLoader holds them. To read them "
    "anew in each epoch, set its 'max_instances_in_memory'."
)
_BEAMS = Gone("Use the arguments of a model's `generate`, such as `num_beams`.")
_DATASETS = Gone("Read the data with a DatasetReader, or with the package `datasets`.")
_OLD_MODEL = Gone("transformers has dropped this model. Use transformers 4.57, or another model.")

#: Modules that no longer exist. Those without advice open, and hold what OLD_NAMES gives them.
OLD_MODULES: dict[str, Optional[Gone]] = {
    "overrides": None,
    "allennlp.common.testing.sanity_check_test": None,
    "allennlp.data.dataloader": None,
    "allennlp.data.samplers.samplers": None,
    "allennlp.data.tokenizers.token": None,
    f"{_TOOLKIT}.self_attention": None,
    "allennlp.sanity_checks.(normalization_bias_verification|verification_base)": None,
    f"{_TRAINING}.callbacks.sanity_checks": None,
    f"{_TRAINING}.tensorboard_writer": _TENSORBOARD,
    "allennlp.(tango|commands.tango|common.det_hash|common.sqlite_sparse_sequence)": _TANGO,
    "allennlp_models.(classification|mc).tango": _TANGO,
    "allennlp_models.vision.predictors.vilbert_ir": Gone("Call the model 'vilbert_ir' itself."),
    "torch._six": None,
    "transformers.(deepspeed|generation_(utils|logits_process|stopping_criteria))": None,
    "transformers.generation_beam_(search|constraints)": _BEAMS,
    "transformers.data.(datasets|metrics|processors)": _DATASETS,
    r"transformers.models.\w+.tokenization_\w+_fast": None,
    _MERGED_TOKENIZERS: None,
}

_ALLENNLP: dict[str, dict[str, Union[str, Gone]]] = {
    "allennlp.commands": {"Tango": _TANGO},
    "allennlp.common.file_utils": {
        "get_from_cache": "allennlp.common.file_utils:cached_path",
        "filename_is_safe|SAFE_FILENAME_CHARS": _TANGO,
        "Tqdm": "allennlp.common",
    },
    "allennlp.common.from_params": {"CustomDetHash": _TANGO},
    "allennlp.common.model_card": {
        "CaveatsAndRecommendations|EthicalConsiderations": r"allennlp.common.model_card:Model\g<0>"
    },
    "allennlp.common.params": {"unflatten|with_fallback": f"{_RESTORED}.params"},
    "allennlp.common.registrable": {"T": "allennlp.common.from_params"},
    "allennlp.common.testing.sanity_check_test": {
        _PUBLIC: "allennlp.common.testing.confidence_check_test"
    },
    "allennlp.data(.dataloader|.dataset_readers(.dataset_reader)?)?": {
        "PyTorchDataLoader": Gone("Use allennlp.data.data_loaders.MultiProcessDataLoader."),
        "AllennlpDataset": _DATASET,
        "AllennlpLazyDataset": _LAZY_DATASET,
    },
    r"allennlp.data.(dataloader|data_loaders.\w*data_loader)": {
        "allennlp_collate|DataLoader|TensorDict|Batch|DatasetReader": "allennlp.data",
        "DatasetReaderInput|WorkerInfo": "allennlp.data.dataset_readers.dataset_reader",
        "_MultitaskDatasetReaderShim": "allennlp.data.dataset_readers.multitask",
    },
    "allennlp.data.samplers.samplers": {"BatchSampler": "allennlp.data.samplers"},
    "allennlp.data.samplers(.samplers)?": {
        "(|Sequential|Random|SubsetRandom|WeightedRandom|BasicBatch)Sampler": Gone(
            "Give the data loader 'batch_size' and 'shuffle', or subclass BatchSampler."
        )
    },
    "allennlp.data.tokenizers.token": {_PUBLIC: "allennlp.data.tokenizers.token_class"},
    "allennlp.fairness(.fairness_metrics)?": {
        "DemographicParityWithoutGroundTruth": "allennlp.fairness:AssociationWithoutGroundTruth"
    },
    _CRF: {_PUBLIC: f"{_CRF}.conditional_random_field"},
    f"{_TOOLKIT}.self_attention": {"SelfAttention": f"{_TOOLKIT}.attention_module"},
    f"{_TOOLKIT}.t5": {
        "T5AttentionOutput": f"{_TOOLKIT}.attention_module:AttentionOutput",
        "apply_mask": f"{_TOOLKIT}.util",
    },
    "allennlp.nn.util": {"has_tensor": Gone("`move_to_device` now takes any object.")},
    "allennlp.sanity_checks.(normalization_bias_verification|verification_base)": {
        _PUBLIC: "allennlp.sanity_checks"
    },
    f"{_TRAINING}(.trainer)?": {
        "Tensor[Bb]oardWriter": _TENSORBOARD,
        "BatchCallback|EpochCallback": _CALLBACK,
        "(TensorBoard|TrackEpoch|ConsoleLogger)Callback": f"{_TRAINING}.callbacks",
    },
    f"{_TRAINING}.(trainer|callbacks|callbacks.sanity_checks)": {
        "SanityChecksCallback": f"{_CONFIDENCE}:ConfidenceChecksCallback",
        "SanityCheckError": f"{_CONFIDENCE}:ConfidenceCheckError",
    },
    f"{_TRAINING}.trainer": {_PUBLIC: f"{_TRAINING}.gradient_descent_trainer"},
    f"{_TRAINING}.learning_rate_schedulers.learning_rate_scheduler": {
        r"\w+LearningRateScheduler": f"{_TRAINING}.learning_rate_schedulers.pytorch_lr_schedulers"
    },
    rf"{_TRAINING}.metrics.\w+": {
        "is_distributed": "allennlp.common.util",
        "_prf_divide": "allennlp.nn.util:nan_safe_tensor_divide",
    },
    f"{_TRAINING}.util": {
        "datasets_from_params|read_all_datasets": Gone("Use `data_loaders_from_params`.")
    },
    "allennlp_models.vision.dataset_readers.vqav2": {
        _PUBLIC: "allennlp_models.vision.dataset_readers.utils"
    },
    "allennlp_models.vision.predictors": {
        "VilbertImageRetrievalPredictor": Gone("Call the model 'vilbert_ir' itself.")
    },
}

_HELPERS = "find_pruneable_heads_and_indices|torch_int_div|top_k_top_p_filtering"
_TRANSFORMERS: dict[str, dict[str, Union[str, Gone]]] = {
    "transformers(.optimization)?": {"AdamW": "allennlp_compat.adamw"},
    "transformers(.models.auto(.modeling_auto)?)?": {
        "AutoModelWithLMHead": f"{_RESTORED}.modeling",
        "AutoModelForVision2Seq": "transformers:AutoModelForImageTextToText",
        "MODEL_FOR_VISION_2_SEQ_MAPPING": "transformers:MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
        "MODEL_WITH_LM_HEAD_MAPPING": Gone("Use MODEL_FOR_MASKED_LM_MAPPING or its siblings."),
    },
    "transformers": {
        r"(\w+)FeatureExtractor": r"transformers:\1ImageProcessor",
        "MT5Tokenizer(Fast)?": "transformers:T5Tokenizer",
        "BloomTokenizerFast": "transformers:PreTrainedTokenizerFast",
        "Wav2Vec2Tokenizer": "transformers:Wav2Vec2CTCTokenizer",
        r"\w*Beam(Search)?Scorer|\w*Constraint\w*|HammingDiversityLogitsProcessor": _BEAMS,
        r"Input(Example|Features)|DataProcessor|TextDataset\w*": _DATASETS,
        r"(Glue|Squad|LineByLine|glue_|squad_|xnli_)\w+": _DATASETS,
        "DataCollatorForWholeWordMask": Gone(
            "Use DataCollatorForLanguageModeling with whole_word_mask=True."
        ),
        "(Summarization|Translation|Text2TextGeneration|Conversational)Pipeline": _BEAMS,
        r"(TransfoXL|Realm|RetriBert|QDQBert|MMBT|XLMProphetNet|Tapex|Speech2Text2)\w+": _OLD_MODEL,
        r"(TF|Flax|FLAX)[A-Z_]\w+": Gone("Use the PyTorch class, whose name lacks the prefix."),
    },
    "transformers(.tokenization_utils_base)?": {
        "SpecialTokensMixin": "transformers:PreTrainedTokenizerBase"
    },
    "transformers(.file_utils|.utils(.hub|.generic)?)?": {
        "cached_path": "allennlp.common.file_utils",
        "cached_property": "functools",
        "(PYTORCH_)?TRANSFORMERS_CACHE|PYTORCH_PRETRAINED_BERT_CACHE|default_cache_path": (
            "huggingface_hub.constants:HF_HUB_CACHE"
        ),
        "is_offline_mode|get_full_repo_name": "huggingface_hub",
        "hf_bucket_url|get_from_cache|get_file_from_repo|is_remote_url": Gone(
            "Use transformers.utils.cached_file."
        ),
    },
    r"transformers(.modeling_utils|.pytorch_utils|.generation_utils|.models.\w+.modeling_\w+)?": {
        "Conv1D|apply_chunking_to_forward|prune_linear_layer": "transformers.pytorch_utils",
        _HELPERS: f"{_RESTORED}.modeling",
        "prune_(conv1d_)?layer": Gone("Heads are no longer pruned. Remove the import."),
    },
    "transformers.modeling_utils": {
        "PretrainedConfig|GenerationMixin": "transformers",
        "ModelOutput|replace_return_docstrings": "transformers.utils",
        "get_activation": "transformers.activations",
        "no_init_weights": "transformers.initialization",
        "load_sharded_checkpoint": "transformers.trainer_utils",
        "SequenceSummary|SQuADHead|Pooler(StartLogits|EndLogits|AnswerClass)": (
            r"transformers.models.xlm.modeling_xlm:XLM\g<0>"
        ),
        "get_parameter_(device|dtype)": Gone("Use a model's `device` or `dtype`."),
    },
    r"transformers.models.\w+.modeling_\w+": {
        r"\w+_(START|INPUTS)_DOCSTRING|_(CONFIG|TOKENIZER|CHECKPOINT)_FOR_DOC": (
            f"{_RESTORED}.modeling:NO_DOCSTRING"
        ),
        r"add_(start|code_sample)_docstrings\w*|replace_return_docstrings": "transformers.utils",
        "create_position_ids_from_input_ids": "transformers.models.longformer.modeling_longformer",
    },
    r"transformers(.models.\w+.(modeling|configuration)_\w+)?": {
        r"\w+_ARCHIVE_(LIST|MAP)": Gone("The Hub lists the models now. Name the one that you need.")
    },
    "transformers.models.distilbert.modeling_distilbert": {
        "MultiHeadSelfAttention": Gone("Use DistilBertSelfAttention, which has other arguments.")
    },
    _TOKENIZER_MODULE: {
        "BasicTokenizer|WordpieceTokenizer|whitespace_tokenize|load_vocab": (
            "transformers.models.bert.tokenization_bert_legacy"
        ),
        "Wav2Vec2Tokenizer": "transformers",
        "bytes_to_unicode": "transformers.convert_slow_tokenizer",
        "SPIECE_UNDERLINE": "transformers.tokenization_utils_sentencepiece",
        r"\w+TokenizerFast": "transformers",
    },
    _MERGED_TOKENIZERS: {r"\w+Tokenizer": "transformers"},
    "transformers.tokenization_utils(_sentencepiece)?": {
        r"_is_(whitespace|control|punctuation)|Trie": "transformers.tokenization_python",
        r"BatchEncoding|AddedToken|\w+Input(Pair)?|\w+Strategy|TensorType|\w+Base": (
            "transformers.tokenization_utils_base"
        ),
    },
    "transformers.deepspeed": {_PUBLIC: "transformers.integrations.deepspeed"},
    "transformers(.generation_utils|.generation_logits_process)?": {
        "LogitsWarper": "transformers:LogitsProcessor"
    },
    "transformers.generation_(utils|logits_process|stopping_criteria)": {
        "(GreedySearch|Sample)(DecoderOnly|EncoderDecoder)Output": (
            r"transformers.generation:Generate\2Output"
        ),
        "Beam(Search|Sample)(DecoderOnly|EncoderDecoder)Output": (
            r"transformers.generation:GenerateBeam\2Output"
        ),
        _PUBLIC: "transformers.generation",
    },
    "transformers.trainer_utils": {"EvaluationStrategy": "transformers:IntervalStrategy"},
}

_OTHERS: dict[str, dict[str, Union[str, Gone]]] = {
    "numpy": {
        "bool|complex|float|int|object|str": "builtins",
        "unicode": "builtins:str",
        "Inf|Infinity|infty|PINF": "numpy:inf",
        "NaN|NAN": "numpy:nan",
        "float_": "numpy:float64",
        "unicode_": "numpy:str_",
        "string_": "numpy:bytes_",
        "product": "numpy:prod",
        "alltrue": "numpy:all",
        "sometrue": "numpy:any",
    },
    "torch._six": {
        "inf|nan": "math",
        "container_abcs": "collections:abc",
        "int_classes": "builtins:int",
        "string_classes": f"{_RESTORED}.modeling",
    },
    "overrides": {
        "overrides?": f"{_RESTORED}.overrides:overrides",
        "final": "typing",
        "EnforceOverrides": "abc:ABC",
    },
}

OLD_NAMES = {**_ALLENNLP, **_TRANSFORMERS, **_OTHERS}
