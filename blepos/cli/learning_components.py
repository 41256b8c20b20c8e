"""Construction of the service's learning components."""

from collections.abc import Iterator

from blepos.application.workspace import Workspace
from blepos.service.component import Component
from blepos.service.daemon import Daemon
from blepos.service.learning.corrections import CorrectionRecorder, CorrectionRequest
from blepos.service.learning.labels import LabelStore, RemoveLabelRequest
from blepos.service.learning.questions import AnswerRequest, QuestionAsker
from blepos.service.learning.scheduler import LearningScheduler, RestoreRequest
from blepos.service.learning.trainer import Trainer
from blepos.service.mqtt.requests import RequestDispatcher
lazy from blepos.web.hooks import WebHooks
lazy from blepos.web.labels import add_label_routes
lazy from blepos.web.learning import TrainTab


def create_learning_components(
    daemon: Daemon,
    workspace: Workspace | None,
    requests: RequestDispatcher | None,
    hooks: WebHooks | None,
) -> Iterator[Component]:
    """Yield the components for corrections, training and questions.

    Their handlers are registered with `requests` (MQTT) and `hooks` (the web UI), unless those are
    None. Without a `workspace` nothing can be stored, so only the published zone is corrected.
    """
    installation, runner, mqtt = daemon.installation, daemon.pipeline_runner, daemon.mqtt
    labels = LabelStore(workspace, runner) if workspace else None
    corrections = CorrectionRecorder(installation, runner, labels)
    if requests:
        requests.register_handler("correct", CorrectionRequest, corrections.apply_correction)
    if requests or (hooks and hooks.workspace):
        yield corrections
    if not (workspace and labels):
        return
    trainer = Trainer(installation, workspace)
    learning = LearningScheduler(installation, daemon.clock, mqtt, trainer)
    questions = QuestionAsker(workspace, daemon.clock, mqtt, runner, labels, learning)
    labels.on_change.append(learning.handle_label_changes)
    yield from (labels, learning, questions)
    if requests:
        requests.register_handler("learn", dict, learning.train_now)
        requests.register_handler("restore", RestoreRequest, learning.restore_model)
        requests.register_handler("ask", dict, questions.ask_now)
        requests.register_handler("remove_label", RemoveLabelRequest, labels.remove_label)
    else:  # a published question must be answerable, whether or not other requests are allowed
        yield (requests := RequestDispatcher(installation, mqtt, [], daemon.dropped, "answer"))
    requests.register_handler("answer", AnswerRequest, questions.apply_answer)
    if hooks and hooks.workspace:
        add_label_routes(hooks, corrections, labels, questions)
        yield TrainTab(installation, hooks, hooks.workspace, trainer, learning)
