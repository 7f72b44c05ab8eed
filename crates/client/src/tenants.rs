//! Tenants and their quotas. All but [`Client::tenant`] need an admin.

use crate::{
    Client, Result,
    connection::{call, list},
    error::required,
    proto::{self, Quota, Tenant},
};

impl Client {
    /// The tenant that this client acts in.
    pub async fn tenant(&self) -> Result<Tenant> {
        required(call!(self.0, Idempotent, tenants.get_tenant(proto::GetTenantRequest {})).await?.tenant)
    }

    /// By name.
    pub async fn tenants(&self) -> Result<Vec<Tenant>> {
        let request = proto::ListTenantsRequest::default();
        list!(self.0, tenants.list_tenants(request).tenants)
    }

    /// What `quota` leaves unset is as the daemon's configuration file says.
    pub async fn create_tenant(&self, name: &str, quota: Quota) -> Result<Tenant> {
        let request = proto::CreateTenantRequest { name: name.into(), quota: Some(quota) };
        required(call!(self.0, NotIdempotent, tenants.create_tenant(request)).await?.tenant)
    }

    /// What `quota` leaves unset stays as it is.
    pub async fn update_tenant(&self, name: &str, quota: Quota) -> Result<Tenant> {
        let request = proto::UpdateTenantRequest { name: name.into(), quota: Some(quota), reset: false };
        required(call!(self.0, Idempotent, tenants.update_tenant(request)).await?.tenant)
    }

    /// What `quota` leaves unset returns to the configuration file's value.
    pub async fn reset_tenant(&self, name: &str, quota: Quota) -> Result<Tenant> {
        let request = proto::UpdateTenantRequest { name: name.into(), quota: Some(quota), reset: true };
        required(call!(self.0, Idempotent, tenants.update_tenant(request)).await?.tenant)
    }

    /// Ends the tenant's calls, and erases all that it has stored. After a failure, call it again.
    pub async fn delete_tenant(&self, name: &str) -> Result<()> {
        // A repeat could erase a new tenant of the same name.
        call!(self.0, NotIdempotent, tenants.delete_tenant(proto::DeleteTenantRequest { name: name.into() })).await?;
        Ok(())
    }
}
