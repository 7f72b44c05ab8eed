//! Who the caller is.

use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

use crate::{Error, Result};

/// A channel that adds the token, and the tenant if there is one, to every call.
pub type Transport = InterceptedService<Channel, Credentials>;

#[derive(Clone)]
pub struct Credentials {
    bearer: Option<AsciiMetadataValue>,
    tenant: Option<AsciiMetadataValue>,
}

impl Credentials {
    pub(crate) fn new(token: &str, tenant: Option<&str>) -> Result<Self> {
        Ok(Self { tenant: tenant.map(tenant_header).transpose()?, bearer: bearer(token)? })
    }

    pub(crate) fn with_tenant(&self, name: &str) -> Result<Self> {
        Ok(Self { bearer: self.bearer.clone(), tenant: Some(tenant_header(name)?) })
    }
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        for (name, value) in [("authorization", &self.bearer), ("sandtree-tenant", &self.tenant)] {
            if let Some(value) = value {
                request.metadata_mut().insert(name, value.clone());
            }
        }
        Ok(request)
    }
}

fn bearer(token: &str) -> Result<Option<AsciiMetadataValue>> {
    if token.is_empty() {
        return Ok(None);
    }
    let mut value = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| Error::Invalid("the token has characters that no token has".into()))?;
    value.set_sensitive(true);
    Ok(Some(value))
}

/// The daemon checks the name. This only keeps out what a header can't carry.
fn tenant_header(name: &str) -> Result<AsciiMetadataValue> {
    let fits = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic());
    name.parse().ok().filter(|_| fits).ok_or_else(|| Error::Invalid(format!("{name:?} is not a tenant's name")))
}
