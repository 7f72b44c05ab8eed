//! Making templates: from images, Dockerfiles and snapshots, and from other daemons' files.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use sandtree_files::read_small_file;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    Client, CreateOptions, Error, ExpiryAction, ImportOptions, Result,
    proto::{self, build_spec::Source, build_template_request::Part, build_template_response::Event},
    source,
};

/// How long an export's sandbox stays, if this process dies.
const EXPORT_SANDBOX_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// For [`Client::build_template`]. Unless it is given a name, the template is a cached one, named after its content.
#[derive(Clone, Debug)]
#[must_use]
pub struct BuildOptions {
    spec: proto::BuildSpec,
    /// All that the daemon may read of this machine.
    source: Option<PathBuf>,
}

impl BuildOptions {
    /// `[HOST[:PORT]/]NAME[:TAG][@DIGEST]` in a registry, or on this machine `oci:PATH[:TAG]`, `oci-archive:PATH[:TAG]`
    /// or `docker-archive:PATH[:TAG]`.
    pub fn image(reference: &str) -> Self {
        let local = ["oci:", "oci-archive:", "docker-archive:"].iter().find_map(|kind| reference.strip_prefix(kind));
        let Some(local) = local else { return Self::registry_image(reference) };
        let (path, tag) = local.split_once(':').filter(|_| !Path::new(local).exists()).unwrap_or((local, ""));
        Self::new(Source::LocalImage(tag.into()), Some(path.into()))
    }

    /// As [`Self::image`], for a reference from somebody who may not read this machine's files.
    pub fn registry_image(reference: &str) -> Self {
        Self::new(Source::Image(reference.into()), None)
    }

    /// A Dockerfile on this machine, and the folder that it copies from, which is its own by default. A file
    /// `NAME.dockerignore` beside the Dockerfile `NAME` takes the place of that folder's `.dockerignore`. It blocks.
    pub fn dockerfile_at(path: &Path, context: Option<PathBuf>) -> Result<Self> {
        let text = read_small_file(path).map_err(Error::local("read", path))?;
        let mut options =
            Self::dockerfile(text, context.unwrap_or_else(|| Path::new(".").join(path).with_file_name("")));
        let rules = path.with_added_extension("dockerignore");
        options.spec.ignore_rules = match read_small_file(&rules) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            read => Some(read.map_err(Error::local("read", &rules))?.into()),
        };
        Ok(options)
    }

    /// A Dockerfile's text, and the folder that it copies from. For a file, use [`Self::dockerfile_at`].
    pub fn dockerfile(text: impl Into<Bytes>, context: impl Into<PathBuf>) -> Self {
        Self::new(Source::Dockerfile(text.into()), Some(context.into()))
    }

    /// Steps on a template, and the folder with the archives that they copy from.
    pub fn steps(steps: proto::BuildSteps, archives: impl Into<PathBuf>) -> Self {
        Self::new(Source::Steps(steps), Some(archives.into()))
    }

    fn new(from: Source, source: Option<PathBuf>) -> Self {
        Self { spec: proto::BuildSpec { source: Some(from), ..Default::default() }, source }
    }

    /// Its name, description, size, defaults, warm script and start command, as far as they are set.
    pub fn template(mut self, template: proto::Template) -> Self {
        self.spec.template = Some(template);
        self
    }

    /// The Dockerfile's stage to build, in place of the last.
    pub fn target(mut self, stage: impl Into<String>) -> Self {
        self.spec.target = stage.into();
        self
    }

    pub fn arg(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.spec.args.insert(name.into(), value.into());
        self
    }

    pub fn no_cache(mut self) -> Self {
        self.spec.no_cache = true;
        self
    }

    /// What RUN steps can reach. By default, nothing, and a step that tries to connect fails.
    pub fn network(mut self, policy: impl Into<proto::NetworkPolicy>) -> Self {
        self.spec.network = Some(policy.into());
        self
    }

    /// Makes the image's ENTRYPOINT and CMD the start command. One that the template has takes the place of CMD.
    pub fn run_entrypoint(mut self) -> Self {
        self.spec.run_entrypoint = true;
        self
    }

    pub fn login(
        mut self,
        registry: impl Into<String>,
        username: impl Into<String>,
        password: impl Into<String>,
    ) -> Self {
        let login = proto::RegistryLogin { username: username.into(), password: password.into() };
        self.spec.logins.insert(registry.into(), login);
        self
    }
}

impl Client {
    /// Answers when the template is there. What the daemon has already is not fetched or run again.
    pub async fn build_template(
        &self,
        options: BuildOptions,
        progress: impl Fn(proto::BuildProgress),
    ) -> Result<proto::Template> {
        if let Some(source) = &options.source {
            tokio::fs::metadata(source).await.map_err(Error::local("open", source))?;
        }
        let attempt = || async {
            let (requests, outgoing) = mpsc::channel(4);
            // The channel has room, and is not closed.
            let _ = requests.try_send(proto::BuildTemplateRequest { part: Some(Part::Spec(options.spec.clone())) });
            let mut responses =
                self.0.check(self.raw().builds().build_template(ReceiverStream::new(outgoing)).await)?;
            while let Some(response) = self.0.check(responses.get_mut().message().await)? {
                match response.event {
                    Some(Event::Template(template)) => return Ok(template),
                    Some(Event::Progress(update)) => progress(update),
                    Some(question) => {
                        let (root, requests) = (options.source.clone(), requests.clone());
                        tokio::task::spawn_blocking(move || source::answer(root.as_deref(), question, &requests));
                    }
                    None => {}
                }
            }
            Err(Error::Protocol("the build ended with no template".into()))
        };
        self.0.retrying(attempt).await
    }

    /// The template, which is built first if it is missing and a recipe has its name. [`Self::create`] would do that
    /// too, with no progress.
    pub async fn prepare_template(
        &self,
        name: &str,
        progress: impl Fn(proto::BuildProgress),
    ) -> Result<proto::Template> {
        use proto::prepare_template_response::Event;
        let attempt = || async {
            let request = proto::PrepareTemplateRequest { name: name.into() };
            let mut responses = self.0.check(self.raw().builds().prepare_template(request).await)?;
            while let Some(response) = self.0.check(responses.get_mut().message().await)? {
                match response.event {
                    Some(Event::Template(template)) => return Ok(template),
                    Some(Event::Progress(update)) => progress(update),
                    None => {}
                }
            }
            Err(Error::Protocol("the build ended with no template".into()))
        };
        self.0.retrying(attempt).await
    }

    /// Writes a template, with its image and what runs in it, to one file. It is a snapshot's export.
    pub async fn export_template(&self, name: &str, file: &Path) -> Result<()> {
        let sandbox =
            self.create(CreateOptions::template(name).lifetime(EXPORT_SANDBOX_LIFETIME, ExpiryAction::Delete)).await?;
        let exported = async { self.export_snapshot(&sandbox.info().await?.snapshot_id, file).await }.await;
        exported.and(sandbox.delete().await)
    }

    /// Makes a template from an export, of a template or of any snapshot. Unless its memory is taken and can be
    /// restored, its files are booted, and its start command runs again.
    pub async fn import_template(&self, name: &str, file: &Path, files_only: bool) -> Result<proto::Template> {
        let snapshot = self.import_snapshot(file, ImportOptions { name: None, files_only }).await?.id;
        let description = format!("imported from {}", file.file_name().unwrap_or_default().display());
        let template =
            proto::Template { name: name.into(), snapshot: snapshot.clone(), description, ..Default::default() };
        let put = self.replace_template(template).await;
        self.delete_snapshot(&snapshot).await.and(put)
    }

    /// As [`Self::put_template`], but one that it replaces keeps its sharing and its warm pool.
    pub async fn replace_template(&self, template: proto::Template) -> Result<proto::Template> {
        let old = match self.template(&template.name).await {
            Ok(old) if old.tenant == self.caller().await?.tenant => old,
            Err(error) if error.code() != crate::Code::NotFound => return Err(error),
            _ => proto::Template::default(),
        };
        self.put_template(proto::Template { shared: old.shared, warm_pool: old.warm_pool, ..template }).await
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_dockerfile_brings_its_own_ignore_file_and_fails_if_that_can_not_be_read() {
        let folder = tempfile::tempdir().unwrap();
        let [dockerfile, rules] = ["web.Dockerfile", "web.Dockerfile.dockerignore"].map(|it| folder.path().join(it));
        fs::write(&dockerfile, "FROM scratch").unwrap();
        let read = || BuildOptions::dockerfile_at(&dockerfile, Some("other".into())).map(|it| it.spec.ignore_rules);
        assert_eq!(read().unwrap(), None);
        fs::write(&rules, ".env").unwrap();
        assert_eq!(read().unwrap(), Some(".env".into()));
        fs::write(&rules, vec![b'#'; (1 << 20) + 1]).unwrap();
        assert!(read().unwrap_err().to_string().contains("web.Dockerfile.dockerignore"));
    }
}
