"""Which tasks a checkpoint was made for, as its config and its files from sentence-transformers tell."""

from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.loading.heads import task_class


def embeds(checkpoint: Checkpoint) -> bool:
    modules = checkpoint.sentence_modules
    return not (modules.is_cross_encoder if modules else task_class(checkpoint.config))


def answers_in_words(checkpoint: Checkpoint) -> bool:
    """Whether it is a language model, which can judge a document only by its next token."""
    modules = checkpoint.sentence_modules
    return not (checkpoint.architecture.is_bidirectional or checkpoint.labels or (modules and modules.head))


def reranks(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint can rerank. A head must have one output, or two that have no other meaning."""
    modules, labels = checkpoint.sentence_modules, checkpoint.labels
    if modules and modules.head and modules.is_cross_encoder:
        return modules.head.size <= 2
    if labels:
        return len(labels.names) == 1 or (len(labels.names) == 2 and labels.are_unnamed)
    return answers_in_words(checkpoint)


def unrun_code(checkpoint: Checkpoint) -> str | None:
    """Says that it has code of its own for its vectors or scores. Such code may make attention bidirectional."""
    own = getattr(checkpoint.config, "auto_map", None) or {}
    code = own.get("AutoModelForSequenceClassification" if checkpoint.labels else "AutoModel")
    if not code or (answers_in_words(checkpoint) and "AutoModelForCausalLM" in own):
        return None
    return f"{checkpoint.name} computes its outputs with code of its own, {code!s:.100}, which Prefold does not run"


def made_for(checkpoint: Checkpoint) -> str:
    """What a checkpoint that is no plain language model is, and which DAG runs it."""
    name, labels, modules = checkpoint.name, checkpoint.labels, checkpoint.sentence_modules
    if embeds(checkpoint):
        kind = "an embedding model" if modules else "an encoder"
        return f"{name} is {kind}, which gives a vector for each text and no words, labels or scores. Use dag=embed"
    if labels and len(labels.names) > 1 and not (modules and reranks(checkpoint)):
        return f"{name} is a classifier, with the labels {', '.join(labels.names):.200}. Use dag=classify"
    if reranks(checkpoint):
        single = ", or dag=classify if it scores single texts" if labels else ""
        return f"{name} is a reranker, which gives one score for a query and a document. Use dag=rerank{single}"
    return (
        f"{name} is a {task_class(checkpoint.config) or 'cross-encoder'}, whose head Prefold does not run. "
        "For its hidden states, use dag=embed embed.pooling=mean"
    )
